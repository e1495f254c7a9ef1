title: Absorption by width, budget and architecture
notes: >-
  Layer 6 of Pythia-160m, trained on WordNet's glosses. SAELens's own trainer made the last three.
train:
  - {width: [2048, 4096, 8192], seed: [0, 1, 2]}
  - {width: 4096, budget: [8, 64], seed: [0, 1, 2]}
  - {architecture: matryoshka, width: 8192, seed: [0, 1, 2]}
load: [saelens-jumprelu, saelens-batchtopk, saelens-broken]
audit:
  draws: 100
  allow_unfit: true
