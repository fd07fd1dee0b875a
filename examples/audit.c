/* A routine that keeps every change, and adds a row about each transaction to a table of the target:
 *
 *     CREATE TABLE public.audit (link text, position pg_lsn, inserts bigint, updates bigint, deletes bigint);
 *
 * Build it with: cc -O2 -shared -fPIC -I ../routine -o audit.so audit.c
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "syncline_routine.h"

typedef struct {
    long counts[3];
} tally;

int hds_ubegin(hds_context *context)
{
    context->state = calloc(1, sizeof(tally));
    context->message = "out of memory";
    return context->state ? HDS_PASS : HDS_FAIL;
}

int hds_uedit(hds_context *context, const hds_change *change)
{
    tally *open = context->state;

    if (change->op >= HDS_INSERT && change->op <= HDS_DELETE) {
        open->counts[change->op - HDS_INSERT]++;
    } else if (change->op == HDS_COMMIT) {
        char counts[3][24];
        const hds_column columns[] = {
            {"link", context->link}, {"position", change->position},
            {"inserts", counts[0]},  {"updates", counts[1]}, {"deletes", counts[2]},
        };
        const hds_change row = {.op = HDS_INSERT, .schema = "public", .table = "audit", .new_row = {columns, 5}};

        for (int kind = 0; kind < 3; kind++)
            snprintf(counts[kind], sizeof counts[kind], "%ld", open->counts[kind]);
        context->emit(context, &row);
        memset(open, 0, sizeof *open);
    }
    return HDS_PASS;
}

int hds_uend(hds_context *context)
{
    free(context->state);
    return HDS_PASS;
}
