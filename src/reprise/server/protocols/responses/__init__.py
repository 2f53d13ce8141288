"""/v1/responses: OpenAI's protocol for agents."""
