"""The ways to extend kinoloom. docs/guides/extending.md goes through them."""
