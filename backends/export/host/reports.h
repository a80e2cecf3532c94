/* Fills the words that kernels leave behind into the texts that Python shows. */

static void krn_append_integer(krn_text *to, krn_wide value) {
    char digits[48] = "", *first = digits + sizeof digits - 1;
    krn_unsigned_wide rest = value < 0 ? -(krn_unsigned_wide)value : (krn_unsigned_wide)value;
    do *--first = (char)('0' + rest % 10);
    while (rest /= 10);
    krn_append(to, "%s%s", value < 0 ? "-" : "", first);
}

/* A value stands between each two pieces. NULL ends those. */
static void krn_append_between(krn_text *to, const char *const *pieces, const krn_wide *values) {
    for (; krn_append(to, "%s", *pieces), pieces[1]; pieces++) krn_append_integer(to, *values++);
}

static void krn_append_item(krn_text *to, const krn_logged *launch, krn_wide number) {
    const krn_kernel *kernel = launch->origin->kernel;
    const krn_wide *slope = launch->recalled + 2 * kernel->axes;
    krn_wide position[KRN_AXES] = {0};
    for (int axis = kernel->axes; axis--;) {
        const krn_wide begin = launch->recalled[2 * axis], length = launch->recalled[2 * axis + 1] - begin;
        position[axis] = begin + number % length;
        number /= length;
    }
    krn_append(to, "(");
    for (int axis = 0; axis < kernel->axes; axis++) {
        krn_wide variable = position[axis];
        for (int earlier = 0; earlier < axis && kernel->has_slopes; earlier++) variable += *slope++ * position[earlier];
        if (axis) krn_append(to, ", ");
        krn_append_integer(to, variable);
    }
    krn_append(to, kernel->axes == 1 ? ",)" : ")");
}

typedef struct {
    const krn_logged *launch;
    const krn_site *site, *other;
    uint64_t item;
    const uint64_t *evidence;
} krn_facts;

static krn_wide krn_evidence(const krn_facts *facts, int slot) {
    if (slot == KRN_NONE) return 0;
    return facts->site->evidence[slot] == 'u' ? (krn_wide)facts->evidence[slot] : (int64_t)facts->evidence[slot];
}

static void krn_append_filled(krn_text *to, const krn_facts *facts, const krn_piece *piece) {
    for (; krn_append(to, "%s", piece->text), piece->slot != KRN_NONE; piece++) {
        if (piece->slot == KRN_ITEM) krn_append_item(to, facts->launch, facts->item);
        else if (piece->slot == KRN_OTHER_ITEM) krn_append_item(to, facts->launch, facts->evidence[facts->site->other_at]);
        else if (piece->slot == KRN_OTHER_DID) krn_append(to, "%s", facts->other->did);
        else krn_append_integer(to, krn_evidence(facts, piece->slot));
    }
}

static void krn_append_excerpt(krn_text *to, const krn_facts *facts, const krn_site *site, const krn_piece *label) {
    krn_append(to, *label->text ? "\n%s " : "\n%s", site->excerpt);
    krn_append_filled(to, facts, label);
}

static void krn_report(krn_context *ctx, const uint64_t *record) {
    const krn_logged *launch = &ctx->log[record[KRN_FAULT_OWNER] % KRN_LOG_LAUNCHES];
    const krn_kernel *kernel = launch->origin->kernel;
    const uint64_t *pieces = record + KRN_FAULT_PIECES, others = record[KRN_FAULT_COUNT] - 1;
    const int per_value = 64 / KRN_PIECE_BITS;
    uint64_t values[1 + KRN_MAX_EVIDENCE] = {0};
    for (int k = 0; k < KRN_COUNT(values) * per_value; k++)
        values[k / per_value] |= pieces[k] % (1u << KRN_PIECE_BITS) << (k % per_value * KRN_PIECE_BITS);
    const krn_site *site = &kernel->sites[values[0]];
    krn_facts facts = {launch, site, site, KRN_MAX_WORK_ITEMS - (pieces[0] << 1 >> (KRN_PIECE_BITS + 1)), values + 1};
    if (site->other_label) facts.other = &kernel->sites[facts.evidence[site->other_at + 1]];
    const krn_label *label = site->labels;
    while ((krn_evidence(&facts, label->left) < krn_evidence(&facts, label->right)) != label->is_less) label++;

    krn_text *to = &ctx->fault;
    krn_append(to, "fault[%s]: kernel %s ", site->kind, kernel->name);
    krn_append_filled(to, &facts, site->message);
    krn_append_excerpt(to, &facts, site, label->text);
    if (site->other_label) krn_append_excerpt(to, &facts, facts.other, site->other_label);
    krn_append(to, "\n%*s = work-item ", site->gutter, "");
    krn_append_item(to, launch, facts.item);
    krn_append(to, " on rank 0, %s", ctx->device_name);
    if (others) krn_append(to, "; %" PRIu64 " more work-item%s faulted", others, others > 1 ? "s" : "");
    if (!launch->origin->note) return;
    const int loops_at = 2 * kernel->axes + kernel->has_slopes * kernel->axes * (kernel->axes - 1) / 2;
    krn_append(to, "\n%*s = ", site->gutter, "");
    krn_append_between(to, launch->origin->note, launch->recalled + loops_at);
}
