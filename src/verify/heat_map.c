#include "verify/heat_map.h"

#include <math.h>

#include "verify/failure.h"
#include "verify/output_file.h"
#include "verify/whole_file.h"

#define PAGE_HEAD                                                                                  \
    "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<title>keel diff</title>\n"

enum { NAME_SIZE = 56, LABELLED_COLUMNS = 8, SHADES = 7 };

typedef struct cell {
    bool compared;
    double error;
    size_t position;
    char source[NAME_SIZE];
} cell;

typedef struct map_row {
    char name[NAME_SIZE];
    cell cells[HEAT_MAP_COLUMNS];
} map_row;

/* Shade i is for errors up to 10^(i - 6), and the last for all above. */
static const char PAGE_START[] = PAGE_HEAD
    "<meta http-equiv=\"Content-Security-Policy\" "
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
    "<style>\n"
    "body { font: 14px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }\n"
    "pre { white-space: pre-wrap; max-width: 110ch }\n"
    "table { border-spacing: 1px }\n"
    "th { font-size: 12px; font-weight: normal; text-align: left; white-space: nowrap }\n"
    "td { width: 14px; min-width: 8px; height: 14px; padding: 0 }\n"
    "td:hover { outline: 2px solid #000 }\n"
    "span { display: inline-block; width: 14px; height: 14px; margin: 0 4px -2px 14px }\n"
    ".same { background: #dbe7f0 } .unknown { background: #3b1464 }\n"
    ".s0 { background: #fff8d6 } .s1 { background: #ffeba6 } .s2 { background: #fed272 }\n"
    ".s3 { background: #fda848 } .s4 { background: #f8702f } .s5 { background: #dc2f1e }\n"
    ".s6 { background: #8f0a20 }\n"
    "</style>\n<h1>keel diff</h1>\n";

static size_t positions_per_cell(const heat_map *map) {
    return map->positions ? (map->positions - 1) / HEAT_MAP_COLUMNS + 1 : 1;
}

static map_row *rows_end(const heat_map *map) {
    return map->rows.length ? (map_row *)(map->rows.data + map->rows.length) : NULL;
}

void heat_map_mark(heat_map *map, const char *row, size_t length, size_t position, double error,
                   const char *source) {
    if (!map || position >= map->positions) return;
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%.*s", (int)length, row);
    if (!rows_end(map) || strcmp(rows_end(map)[-1].name, name) != 0) {
        map_row added = {0};
        memcpy(added.name, name, sizeof name);
        buffer_append(&map->rows, &added, sizeof added);
    }
    if (map->rows.failed) return;
    cell *marked = &rows_end(map)[-1].cells[position / positions_per_cell(map)];
    if (marked->compared && marked->error >= error) return;
    *marked = (cell){.compared = true, .error = error, .position = position};
    snprintf(marked->source, sizeof marked->source, "%s", source);
}

static void write_escaped(buffer *page, const char *text) {
    for (; *text; text++) {
        if (strchr("<>&\"'", *text)) {
            buffer_format(page, "&#%d;", *text);
        } else {
            buffer_append(page, text, 1);
        }
    }
}

static void write_cell(buffer *page, const cell *shown) {
    if (!shown->compared) {
        buffer_text(page, "<td></td>");
        return;
    }
    if (shown->error == 0 || isinf(shown->error)) {
        buffer_format(page, "<td class=\"%s\" title=\"", shown->error == 0 ? "same" : "unknown");
    } else {
        const double shade = fmin(fmax(ceil(log10(shown->error)) + SHADES - 1, 0), SHADES - 1);
        buffer_format(page, "<td class=\"s%d\" title=\"%.3g: ", (int)shade, shown->error);
    }
    write_escaped(page, shown->source);
    buffer_format(page, " at position %zu\"></td>", shown->position);
}

static void write_legend(buffer *page, const heat_map *map) {
    buffer_format(page, "<p>Each cell shows %s. Point at one for its figure.</p>\n", map->measure);
    buffer_text(page, "<p><span class=\"same\"></span>equal");
    for (int shade = 0; shade < SHADES - 1; shade++) {
        buffer_format(page, "<span class=\"s%d\"></span>&le; 1e%d", shade, shade - SHADES + 1);
    }
    buffer_format(page, "<span class=\"s%d\"></span>more", SHADES - 1);
    buffer_text(page, "<span class=\"unknown\"></span>not finite, or of unknown size</p>\n");
}

static void write_table(buffer *page, const heat_map *map) {
    const size_t step = positions_per_cell(map), columns = (map->positions + step - 1) / step;
    buffer_format(page, "<table>\n<tr><th>%s \\ position</th>", map->row_title);
    for (size_t column = 0; column < columns; column += LABELLED_COLUMNS) {
        buffer_format(page, "<th colspan=\"%d\">%zu</th>", LABELLED_COLUMNS, column * step);
    }
    for (const map_row *row = (const map_row *)map->rows.data; row != rows_end(map); row++) {
        buffer_text(page, "</tr>\n<tr><th>");
        write_escaped(page, row->name);
        buffer_text(page, "</th>");
        for (size_t column = 0; column < columns; column++) write_cell(page, &row->cells[column]);
    }
    buffer_text(page, "</tr>\n</table>\n</html>\n");
}

keel_status heat_map_write(const heat_map *map, const char *path, const char *summary,
                           keel_error *error) {
    VERIFY_TRY(output_check_replaceable(path, file_starts_with(path, PAGE_HEAD), "keel diff --html",
                                        error));
    buffer page = {0};
    buffer_format(&page, "%s<pre>", PAGE_START);
    write_escaped(&page, summary);
    buffer_text(&page, "</pre>\n");
    write_legend(&page, map);
    write_table(&page, map);
    const keel_status status =
        page.failed || map->rows.failed
            ? VERIFY_FAIL_MEMORY(error)
            : output_write(path, OUTPUT_REPLACE, page.data, page.length, error);
    buffer_free(&page);
    return status;
}

void heat_map_free(heat_map *map) {
    buffer_free(&map->rows);
}
