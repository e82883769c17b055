"""Fine-tuning on chats and prompt-completion pairs, with the loss on the answers."""
