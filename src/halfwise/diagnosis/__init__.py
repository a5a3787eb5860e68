"""Finding the op that breaks a half-precision run, and the policy that mends it."""
