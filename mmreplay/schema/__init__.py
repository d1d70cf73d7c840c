"""What a step consists of: spaces, their fields, nests of arrays, and checks of arguments."""
