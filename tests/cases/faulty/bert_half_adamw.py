"""A pure fp16 BERT with AdamW. Unused embedding rows have no gradient, and eps is 0 in fp16."""
import sys

import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
torch.manual_seed(0)

config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, max_position_embeddings=16, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
model = BertForSequenceClassification(config).to(device, torch.float16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
ids = torch.randint(1, 50, (8, 10)).to(device)
for step in range(8):
    loss = model(ids, labels=ids[:, 0] % 2).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # origin
    print(f"step {step} loss {loss.item():.4f}")
