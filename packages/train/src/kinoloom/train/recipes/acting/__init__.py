"""The Wan recipes that know of actions: a world model and a policy."""
