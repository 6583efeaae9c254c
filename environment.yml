# conda env create -f environment.yml, from the checkout's root
name: specfed-mpi
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - mpich
  - mpi4py>=4.1
  - h5py>=3.16
  - pip
  - pip:
      # conda-forge's transformers can lag behind the version that the runner needs.
      - torch==2.16.0
      - .[report]
