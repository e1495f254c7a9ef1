title: Other hooks and models
train:
  - model: EleutherAI/pythia-160m
    hook: [blocks.6.hook_mlp_out, blocks.6.hook_resid_post, blocks.11.hook_resid_post]
  - model: EleutherAI/pythia-410m
    hook: blocks.12.hook_mlp_out
  - model: openai-community/gpt2
    hook: [blocks.6.hook_resid_post, blocks.11.hook_resid_post]
audit:
  families: wordnet
