title: HiPACE
author: the HiPACE developers
copyright: "2027"
only_build_toc_files: true

execute:
  execute_notebooks: "off"  # papermill has run them already

parse:
  myst_enable_extensions: [amsmath, colon_fence, deflist, dollarmath]

launch_buttons:
  notebook_interface: jupyterlab
  colab_url: ""
  binderhub_url: ""

sphinx:
  extra_extensions:
    - hipace_utils.report.site
  recursive_update: true
  config:
    html_title: HiPACE
    html_theme_options:
      navbar_persistent: []
    mathjax_path: tex-svg-full.js  # our extension copies it from sphinx-mathjax-offline
    myst_heading_anchors: 3
    nb_render_markdown_format: myst
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
