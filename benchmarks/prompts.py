"""The prompts that models are converted and tuned on. Each benchmark judges them on others."""

SEEN = [
    "The committee will publish its findings on Tuesday, after a review of all the evidence.",
    "Translate to German: the house is small.",
    "Why is the sky blue?",
    "Prices rose by 3.4% in the year to March, the slowest pace since 2021.",
]
