"""The verbs. They name no particular model."""
