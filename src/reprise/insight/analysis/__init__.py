"""`reprise analyze`: finding what makes a log's prompts miss, and what each fix gains."""
