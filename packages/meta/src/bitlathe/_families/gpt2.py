"""GPT-2."""

from __future__ import annotations

from bitlathe._families.family import Family, Mlx

GPT2 = Family("GPT-2", "gpt2", "gpt2.GPT2Model", "GPT2LMHeadModel", mlx=Mlx(prefix="model."))
