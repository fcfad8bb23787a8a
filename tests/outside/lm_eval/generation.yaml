include: common.yaml.inc
task: capitals_generation
output_type: generate_until
doc_to_text: "Italy: Rome\nSpain: Madrid\nChina: Beijing\n{{country}}:"
doc_to_target: " {{capital}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 8, do_sample: false}
metric_list: [{metric: exact_match}]
