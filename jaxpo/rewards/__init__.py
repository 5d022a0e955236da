"""Built-in rewards. A reward is a plain function whose parameters name what it needs."""

from jaxpo.rewards.builtin import brevity, env, exact_match, final_number, format, math_verify

__all__ = ["brevity", "env", "exact_match", "final_number", "format", "math_verify"]
