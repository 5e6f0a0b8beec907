"""Many runs at once: planning their waves, and the compiled programs that train them."""
