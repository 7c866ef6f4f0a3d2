"""The three ways to extend kinoloom. docs/architecture.md goes through them."""
