from support.served_families import check_family


def test_a_hybrid_with_experts_drafts_for_itself_and_changes_no_token(tmp_path):
    _, drafted = check_family("qwen3_5_moe_text", tmp_path, drafter_is_perfect=True)
    assert drafted > 0.4
