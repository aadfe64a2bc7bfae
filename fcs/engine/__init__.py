"""The scheduler: runs a plan over chains, and knows no method by name."""
