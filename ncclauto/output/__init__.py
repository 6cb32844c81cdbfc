"""Where results go: env files, the cache and the terminal."""
