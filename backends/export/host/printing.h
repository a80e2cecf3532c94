/* Shows what a kernel has printed. */

/* To nearest even. Adding a power of two whose neighbours lie as far apart as the half's does the rounding. */
static double krn_round_to_half(double value, int fraction_bits, int min_exponent) {
    uint64_t bits;
    double anchor;
    memcpy(&bits, &value, sizeof bits);
    const int exponent = (int)(bits >> 52 & 0x7ff) - 1023;
    bits = (bits >> 63 << 63) | (uint64_t)((exponent > min_exponent ? exponent : min_exponent) + 52 - fraction_bits + 1023) << 52;
    memcpy(&anchor, &bits, sizeof anchor);
    volatile double sum = value + anchor;
    return sum - anchor;
}

static double krn_parse_float(const char *text, char type) {
    if (type == 'f') return (double)strtof(text, NULL);
    const double value = strtod(text, NULL);
    return type == 'h' ? krn_round_to_half(value, 10, -14) : type == 'g' ? krn_round_to_half(value, 7, -126) : value;
}

/* With the fewest digits that give the value back, and a point whatever the locale. */
static void krn_print_float(double value, char type) {
    char text[40], digits[20];
    int count = 0;
    if (value != value || value - value != 0) {
        fputs(value != value ? "nan" : value < 0 ? "-inf" : "inf", stdout);
        return;
    }
    for (int precision = 0; precision < 17; precision++) {
        snprintf(text, sizeof text, "%.*e", precision, value);
        if (krn_parse_float(text, type) == value) break;
    }
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9') digits[count++] = *at;
    const int exponent = atoi(at + 1);
    if (*text == '-') putchar('-');
    if (exponent < -4 || exponent >= 16) {
        printf("%.1s%s%.*se%+03d", digits, count > 1 ? "." : "", count - 1, digits + 1, exponent);
        return;
    }
    for (int place = exponent > 0 ? exponent : 0; place >= -1 || place > exponent - count; place--) {
        const int k = exponent - place;
        if (place == -1) putchar('.');
        putchar(k >= 0 && k < count ? digits[k] : '0');
    }
}

static void krn_print_line(const krn_printed *piece, const uint64_t *bits) {
    for (; fputs(piece->text, stdout), piece->type; piece++, bits++) {
        double value;
        memcpy(&value, bits, sizeof value);
        if (piece->type == 'b') fputs(*bits ? "true" : "false", stdout);
        else if (piece->type == 'i') printf("%" PRId64, (int64_t)*bits);
        else if (piece->type == 'u') printf("%" PRIu64, *bits);
        else krn_print_float(value, piece->type);
    }
    putchar('\n');
}

/* A line is its length, the launch id, the work-item's number, the print's number, and the values. */
static int krn_by_work_item(const void *a, const void *b) {
    const uint64_t *first = *(const uint64_t *const *)a, *second = *(const uint64_t *const *)b;
    if (first[2] != second[2]) return first[2] < second[2] ? -1 : 1;
    return (first > second) - (first < second);
}

static int krn_show_prints(krn_context *ctx, const krn_kernel *kernel) {
    uint64_t header[KRN_PRINT_LINES];
    KRN_TRY(krn_read(ctx, header, ctx->prints, sizeof header));
    if (!header[KRN_PRINT_USED]) return KRN_OK;
    const uint64_t wanted = KRN_PRINT_LINES + header[KRN_PRINT_USED];
    const size_t used = wanted < KRN_PRINT_WORDS ? (size_t)wanted : KRN_PRINT_WORDS, bytes = used * sizeof(uint64_t);
    uint64_t *words = malloc(bytes);
    const uint64_t **lines = malloc(used * sizeof *lines);
    int status = words && lines ? krn_read(ctx, words, ctx->prints, bytes) : krn_no_room(ctx, 2 * bytes);
    if (status == KRN_OK) {
        size_t count = 0;
        for (size_t at = KRN_PRINT_LINES; at < used && words[at]; at += words[at]) lines[count++] = words + at;
        qsort(lines, count, sizeof *lines, krn_by_work_item);
        for (size_t k = 0; k < count; k++) krn_print_line(kernel->prints[lines[k][3]], lines[k] + KRN_PRINT_LINE_HEADER);
        fflush(stdout);
        if (header[KRN_PRINT_LOST])
            fprintf(stderr, "krn: kernel %s printed %" PRIu64 " more lines than its log holds\n", kernel->name,
                    header[KRN_PRINT_LOST]);
        status = krn_zero(ctx, ctx->prints, bytes);
    }
    free(words);
    free(lines);
    return status;
}
