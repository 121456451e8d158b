"""What every layer shares: compilation, threads, operators and argument checks."""
