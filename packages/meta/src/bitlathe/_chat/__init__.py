"""Text in and out of a language model.

    messages -> history -> template -> tokens -> the engine -> detokenizing -> a syntax -> pieces

`planning` makes all that an answer needs from the tokenizer alone, `text_engine` runs such plans on
a model, and `engine` is the two together, as `bitlathe.Engine`.
"""
