"""Models from transformers and peft: their stored weight names, adapters and exported folders."""
