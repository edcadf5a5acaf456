"""What happens inside an optimizer. Nothing here is public."""
