"""The numbers behind the views. Nothing here draws."""
