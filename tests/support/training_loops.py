"""These helpers train a model and its offloaded twin alike."""

import copy

import torch
import transformers
from torch import nn

import overspill
from tests.support.zoo import MIB, assert_same

BUDGET = 8 * MIB


def stack(layers=6, width=512, bias=True):
    parts = (
        part
        for _ in range(layers)
        for part in (nn.Linear(width, width, bias=bias), nn.GELU(), nn.Dropout(0.1))
    )
    return nn.Sequential(*parts)


def llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def twins(model, device, budget=BUDGET, **options):
    plain = copy.deepcopy(model).to(device).train()
    return plain, overspill.offload(model.train(), budget, device=device, **options)


def squared_output(model, rows=384):
    weight = next(model.parameters())
    return model(torch.randn(rows, weight.shape[1], device=weight.device)).square().mean()


def next_token_loss(model, length=96):
    tokens = torch.randint(1024, (2, length), device=model.device)
    return model(input_ids=tokens, labels=tokens).loss


def train(model, loss_of=squared_output, optimizer=None, steps=3, seed=1):
    """Take clipped steps on a schedule, and return all that they produced."""
    torch.manual_seed(seed)
    optimizer = optimizer or torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    seen = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        seen += [loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.1)]
        optimizer.step()
        schedule.step()
    gradients = [param.grad for param in model.parameters()]
    return seen, model.state_dict(), gradients, optimizer.state_dict()["state"]


def assert_trains_alike(plain, paged, run=train):
    expected, got = run(plain), run(paged)
    assert_same(got, expected)
    stats = overspill.stats(paged)
    assert stats.sent_bytes > 0
    assert stats.peak_fast_bytes <= stats.budget_bytes
    return stats
