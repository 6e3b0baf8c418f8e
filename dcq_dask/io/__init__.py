"""Reading the user's files and containers, and aligning their labels."""
