"""What frames mean: their history, and the findings in them."""
