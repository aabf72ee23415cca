"""What the Transformer and CoVe share: parallel data, the loss, and translating by beam search."""
