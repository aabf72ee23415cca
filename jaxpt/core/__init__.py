"""The contracts that methods are written against, and what every layer shares."""
