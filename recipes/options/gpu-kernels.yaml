# The zoo's Triton kernels, with xformers as the fallback. Needs a GPU.
model:
  kernel: [triton, xformers]
