"""`tenor serve`: the OpenAI API over one engine, and a playground."""
