"""Pretrained text encoders and image backbones, from Hugging Face's hub or from a folder."""
