title: Dictionary width
train:
  hook: blocks.6.hook_resid_post
  width: [2048, 4096, 8192, 16384, 32768]
audit:
  families: wordnet
