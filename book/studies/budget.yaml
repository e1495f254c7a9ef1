title: Shared and child coding as the budget grows
notes: >-
  Read-out. Average each latent's activation over the templates. A latent is specific to a family
  if its mean over the children is at least five times its mean over other families' children. As
  for the toy dictionaries, it is shared if its sum over the children is at least twice its largest
  value. A family's shared share is the part of its specific latents' activation that shared ones
  carry, averaged over the three seeds.

  Predictions. First, the mean shared share is lower at budget 128 than at budget 8: the 95%
  interval of the paired difference lies below 0. Second, shared coding ends sooner for families of
  larger alpha: take each family's mean log2 budget, weighted by its shared share; its rank
  correlation with alpha, given family size, has a 95% interval below 0. Families with no shared
  latent at any budget are left out of the second test. Both tests use all the noun families.
train:
  hook: blocks.6.hook_resid_post
  budget: [8, 16, 32, 64, 128]
  passes: 1
  seed: [0, 1, 2]
audit:
  families: wordnet
