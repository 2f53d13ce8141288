"""Why a log's prompts miss. Each cause gathers its own evidence, and proposes how to mend it."""
