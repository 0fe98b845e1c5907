"""A chat template with a tokenizer of bytes and marks, and what is made of a model's words."""

import re
from types import SimpleNamespace

import numpy as np
import transformers as tf
from text.chat_model import byte_backend

from bitlathe._chat.detokenizing import Vocabulary
from bitlathe._chat.generation import Generation
from bitlathe._chat.grammars import GrammarConstraint, Grammars
from bitlathe._chat.planning import Chat, Options, Planner
from bitlathe._chat.prompts import Prompter
from bitlathe._engine.sampling import Sampling
from bitlathe._engine.sequence import Request, Token

SPECIAL = re.compile(r'<\|[\w"/]+\|>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\uff5c[^<>]+\uff5c>')
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def tool(name, properties, required=(), **others):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **others}}


def calling(*calls, content="", **others):
    """An assistant's message. Each call is a name with its arguments."""
    listed = [
        {"id": f"call{at:05}", "type": "function", "function": {"name": name, "arguments": given}}
        for at, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed, **others}


class Speaker:
    """Without `has_tokens` the vocabulary has no marks, and a model spells each one."""

    def __init__(self, template, has_tokens=True, marks="", context=100_000):
        backend, named = byte_backend(), (template + marks) * has_tokens
        backend.add_special_tokens(["<bos>", "<eos>", *sorted({*SPECIAL.findall(named)})])
        backend.add_tokens(sorted({*ADDED.findall(named)}))
        self.tokenizer = tf.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
        )
        self.size, self.end = len(self.tokenizer), self.tokenizer.eos_token_id
        self.config = tf.LlamaConfig(vocab_size=self.size, max_position_embeddings=context)
        self.vocabulary = Vocabulary(self.tokenizer, SimpleNamespace())
        self.reload()

    def reload(self):
        self.planner = Planner(Prompter(self.tokenizer, self.config))
        self.grammars = Grammars(self.tokenizer, self.size, {self.end}, self.planner.marks)

    def plan(self, messages, tools=(), options=None, **others):
        return self.planner.chat(Chat(messages, tools, **others), options or Options())

    def prompt(self, *arguments, **others):
        return self.tokenizer.decode(self.plan(*arguments, **others).prompt)

    def rendered(self, messages, tools=None, **variables):
        """By transformers alone."""
        variables = {"add_generation_prompt": True} | variables
        return self.tokenizer.apply_chat_template(messages, tools, tokenize=False, **variables)

    def tokens(self, said):
        """A list may mix text with bytes, which never become a mark's token."""
        parts = [said] if isinstance(said, str | bytes) else said
        encode = self.tokenizer.backend_tokenizer.encode
        return [it for p in parts for it in (p if isinstance(p, bytes) else encode(p).ids)]

    def hear(self, plan, said, finish="stop"):
        """The answer in which a model says that, and the pieces in which it came."""
        tokens = self.tokens(said) + [self.end] * (finish == "stop")
        generation = Generation(
            plan, Request(plan.prompt, len(tokens), Sampling()), self.vocabulary
        )
        for at, token in enumerate(tokens, 1):
            generation.sequence.listener(Token(token, None, finish if at == len(tokens) else None))
        pieces = generation.read()
        return generation.answer, pieces

    def understand(self, plan, said, finish="stop"):
        answer, pieces = self.hear(plan, said, finish)
        assert "".join(piece.text for piece in pieces) == answer.text
        assert "".join(piece.reasoning for piece in pieces) == answer.reasoning
        return answer.reasoning, answer.text, [(it.name, it.arguments) for it in answer.tool_calls]

    def constraint(self, plan):
        return GrammarConstraint(self.grammars.compile(plan.grammar))

    def may_say(self, plan, said):
        constraint = self.constraint(plan)
        for token in [*self.tokens(said), self.end]:
            if constraint.mask(np.zeros(self.size, np.float32))[token]:
                return False
            if token != self.end:
                constraint.accept(token)
        return True

    def babble(self, plan, seed, most=2000):
        """Random tokens that the grammar allows. What closes something is likelier, so it ends."""
        constraint, chance, said = self.constraint(plan), np.random.default_rng(seed), []
        likely, closer = np.zeros(self.size, np.float32), b""
        likely[[*b'"}],)', *range(256, self.size)]] = 3.5
        for _ in range(most):
            scores = likely + chance.gumbel(size=self.size).astype(np.float32)
            if not closer and chance.random() < 0.1:
                closer = chance.choice([b"\n</parameter>", b"</seed:think>"])
            scores[list(closer[:1])], closer = 100, closer[1:]
            if (token := int(constraint.mask(scores).argmax())) == self.end:
                return said
            constraint.accept(token)
            said.append(bytes([token]) if token < 256 else self.tokenizer.decode([token]))
        return None
