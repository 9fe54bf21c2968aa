"""The click commands. They import torch only when a model is needed."""
