# From the repository root: micromamba create -f environment.yml
name: sshnn
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .
