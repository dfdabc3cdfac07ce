"""The CPU back end, for any vector width."""
