# Teach the pretrained model to answer. It learns these rows by heart.
name: lab-chat
model: {pretrained: runs/large}
data: {train: chats.jsonl, validation: 0}
train: {duration: 30epochs, batch_size: 8, lr: 2e-3}
