"""This module has small jobs whose every step depends on all of their state."""

import torch
import transformers
from torch import nn

import overspill


class Training:
    def __init__(self, device, seed, budget=None, optimizer=torch.optim.AdamW):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.Flatten(),
            nn.Linear(8 * 36, 1024),
            nn.Dropout(0.5),
            *(nn.Linear(1024, 1024) for _ in range(2)),
        ).to(device, memory_format=torch.channels_last)
        self.model = overspill.offload(model, budget, device=device) if budget else model
        self.optimizer = optimizer(model.parameters(), lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4])
        self.device, self.steps = device, 0

    def state(self):
        return {key: vars(self)[key] for key in ("model", "optimizer", "scheduler", "steps")}

    def take(self, state):
        self.steps = state["steps"]
        return self

    def step(self):
        """The optimizer steps at every other one, so gradients are state too."""
        loss = self.model(torch.randn(4, 3, 8, 8, device=self.device)).square().mean()
        loss.backward()
        if self.steps % 2:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        self.steps += 1
        return loss.item()


class Generation:
    def __init__(self, device, seed, budget=None, prompt=40, **config):
        torch.manual_seed(seed)
        config = transformers.MistralConfig(
            **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
            | {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 512}
            | {"sliding_window": None, "tie_word_embeddings": True}
            | config
        )
        model = transformers.MistralForCausalLM(config).to(device).eval()
        self.model = overspill.offload(model, budget, device=device) if budget else model
        self.cache = (
            overspill.KVCache(model) if budget else transformers.DynamicCache(config=config)
        )
        self.tokens = torch.randint(99, (2, prompt), device=device)

    def state(self):
        return {"model": self.model, "cache": self.cache, "tokens": self.tokens}

    def take(self, state):
        self.tokens = state["tokens"].to(self.model.device)
        return self

    @torch.inference_mode()
    def step(self):
        new = self.tokens[:, self.cache.get_seq_length() :]
        logits = self.model(new, past_key_values=self.cache).logits[:, -1]
        self.tokens = torch.cat([self.tokens, logits.softmax(-1).multinomial(1)], dim=1)
        return self.tokens[:, -1].tolist(), logits.sum().item()
