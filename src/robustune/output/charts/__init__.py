"""What plots show, as arrays, and the one module that draws them with Matplotlib."""
