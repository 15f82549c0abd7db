"""Turns custom all-reduce off in vLLM and SGLang."""
