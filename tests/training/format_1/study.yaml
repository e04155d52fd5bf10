# Does a second key head help?
base: tiny.yaml
arms: [mha, mqa]
seeds: 2
