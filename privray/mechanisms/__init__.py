"""All the code that draws privacy noise."""
