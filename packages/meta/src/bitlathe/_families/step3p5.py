"""Step 3.5. Nothing in mlx-lm's folders tells whether one was added to its norms."""

from __future__ import annotations

from bitlathe._families.family import Family, Mlx

STEP3P5 = Family(
    "Step 3.5", "step3p5", "step3p5.Step3p5Model", "Step3p5ForCausalLM", mlx=Mlx(is_readable=False)
)
