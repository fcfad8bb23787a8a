"""Reading usage records from a test."""


def counts_of(row):
    return row.num_requests, row.num_prompt_tokens, row.num_cached_tokens, row.num_output_tokens


def recorded(client, tenant):
    """Returns a tenant's requests, and its prompt, cached and output tokens."""
    (row,) = client.usage(tenant=tenant, group_by=())
    return counts_of(row)
