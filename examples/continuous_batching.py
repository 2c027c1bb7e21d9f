"""A server loop with continuous batching: each step mixes prompts, chunks and decoding, and is one CUDA graph.

python examples/continuous_batching.py "What is a GPU?" "Name three rivers."  # downloads SmolLM2-135M-Instruct
"""

import collections
import dataclasses
import sys

import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import cubind as cb


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list  # The prompt, and then the answer too.
    limit: int  # Of both together.
    cached: int = 0
    pages: list = dataclasses.field(default_factory=list)


class Server:
    """For a Llama of Transformers. A step takes up to `budget` tokens of up to `seats` requests."""

    def __init__(self, model, seats=8, budget=64, pages=256, page_size=16):
        self.model, self.budget, self.page_size = model, budget, page_size
        self.waiting, self.running, self.free_pages = collections.deque(), [], list(range(pages))
        config = model.config
        shape = config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, config.head_dim
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)
        sizes = [budget], [budget], [budget], [seats + 1], [seats], [seats, pages]
        self.inputs = [torch.zeros(size, dtype=torch.int32, device=model.device) for size in sizes]
        self.graph = None
        if model.device.type == "cuda":
            self.forward(*self.inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.chosen = self.forward(*self.inputs)
            self.graph = graph

    @torch.no_grad()
    def forward(self, tokens, positions, slots, offsets, lengths, table):
        """Gives each seat's next token."""
        llama = self.model.model
        x = llama.embed_tokens(tokens)
        cos, sin = llama.rotary_emb(x, positions[None])
        for layer, (keys, values) in zip(llama.layers, self.cache, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (project(normed).unflatten(1, (-1, attention.head_dim)) for project in projections)
            q, k = apply_rotary_pos_emb(q, k, cos[0], sin[0])
            cb.write_pages(keys, k, slots)
            cb.write_pages(values, v, slots)
            x = x + attention.o_proj(cb.paged_attention(q, keys, values, table, lengths, q_offsets=offsets).flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(llama.norm(x[offsets[1:] - 1])).argmax(-1)

    def submit(self, prompt, new_tokens):
        request = Request(list(prompt), len(prompt) + new_tokens)
        if not prompt or new_tokens < 1 or request.limit > self.cache.shape[2] * self.page_size:
            raise ValueError("a request needs a prompt and an answer, and both must fit the cache")
        self.waiting.append(request)
        return request

    def step(self):
        """Gives the requests that it has finished."""
        batch = tokens, positions, slots, offsets, lengths, table = [
            torch.zeros_like(x, device="cpu") for x in self.inputs
        ]
        while self.waiting and len(self.running) < len(lengths):
            count = -(-self.waiting[0].limit // self.page_size)
            if count > len(self.free_pages):
                break
            self.waiting[0].pages = [self.free_pages.pop() for _ in range(count)]
            self.running.append(self.waiting.popleft())
        slots.fill_(-1)
        used = 0
        for seat, request in enumerate(self.running):  # The oldest go first, so a long prompt holds up no answer.
            new = request.tokens[request.cached :][: self.budget - used]
            rows, places = slice(used, used + len(new)), torch.arange(len(new)) + request.cached
            table[seat, : len(request.pages)] = torch.tensor(request.pages)
            tokens[rows], positions[rows] = torch.tensor(new), places
            slots[rows] = table[seat, places // self.page_size] * self.page_size + places % self.page_size
            used, request.cached = used + len(new), request.cached + len(new)
            offsets[seat + 1 :], lengths[seat] = used, request.cached
        for target, values in zip(self.inputs, batch, strict=True):
            target.copy_(values)
        if self.graph is None:
            self.chosen = self.forward(*self.inputs)
        else:
            self.graph.replay()

        finished = []
        for request, token in zip(self.running, self.chosen.tolist(), strict=False):
            if request.cached == len(request.tokens):
                request.tokens.append(token)
                if token == self.model.config.eos_token_id or len(request.tokens) == request.limit:
                    self.free_pages += request.pages
                    finished.append(request)
        self.running = [request for request in self.running if request not in finished]
        return finished


if __name__ == "__main__":
    name, on_gpu = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.cuda.is_available()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16" if on_gpu else "float32")
    server = Server(model.to("cuda" if on_gpu else "cpu"))
    for question in sys.argv[1:]:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        server.submit(chat["input_ids"], new_tokens=48)
    while server.waiting or server.running:
        for request in server.step():
            print(tokenizer.decode(request.tokens, skip_special_tokens=True), end="\n\n")
