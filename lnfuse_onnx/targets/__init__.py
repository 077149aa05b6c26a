"""What each back end accepts: its operators, their limits and its opsets."""
