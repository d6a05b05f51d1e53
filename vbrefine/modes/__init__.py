"""The search for the posterior modes that one fit omits."""
